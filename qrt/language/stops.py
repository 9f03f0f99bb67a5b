"""What ends an answer: certain tokens, and certain texts."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence

from qrt.language.config import Config
from qrt.tokenizing.tokenizer import Tokenizer


def marker_ids(config: Config, tokenizer: Tokenizer) -> set[int]:
    """The control tokens that set an answer's reasoning apart."""
    pieces = (piece for marker in config.reasoning_markers for piece in tokenizer.split(marker))
    return {piece for piece in pieces if isinstance(piece, int)}


def resolve_stops(config: Config, tokenizer: Tokenizer) -> tuple[set[int], list[str]]:
    """A model's stop tokens as ids and as texts. If it names none, any special token ends it."""
    if not config.stops:
        return set(tokenizer.special) - marker_ids(config, tokenizer), []
    ids, texts = set(), []
    for stop in config.stops:
        if not isinstance(stop, str) and len(stop) == 1:
            ids.add(stop[0])
            continue
        text = stop if isinstance(stop, str) else tokenizer.spell(stop)
        # Exporters list the likes of ".<end>\n", whose full stop belongs to the answer.
        controls = [piece for piece in tokenizer.split(text) if isinstance(piece, int)]
        if controls:
            ids.add(controls[0])
        elif text:
            texts.append(text)
    return ids, texts


def until_text(pieces: Iterable[str], stops: Sequence[str]) -> Generator[str, None, bool]:
    """Yield the text before the first of `stops`, and return whether there was one."""
    held = ""
    for piece in pieces:
        held += piece
        found = [held.index(stop) for stop in stops if stop in held]
        # An ending that may grow into a stop waits for the next piece.
        undecided = (at for at in range(len(held)) if any(s.startswith(held[at:]) for s in stops))
        end = min(found) if found else next(undecided, len(held))
        if end:
            yield held[:end]
        if found:
            return True
        held = held[end:]
    if held:
        yield held
    return False
