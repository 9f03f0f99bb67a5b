"""A Bundle is what the compiler gives, and with the model all that its runs need."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping

import numpy as np

from qrt.bundle import sections
from qrt.bundle.image import Code, Image
from qrt.bundle.request import Request
from qrt.bundle.target import Target

NO_DRIVER = Code(b"", {})


class Bundle:
    """Without a Target, all its steps are NumPy's."""

    def __init__(
        self,
        target: Target | None,
        images: Mapping[Request, Image],
        segments: Mapping[str, np.ndarray],
        driver: Code,
    ) -> None:
        self.target, self.images, self.driver = target, images, driver
        self.segments = segments
        """The packed constants that the Images name. Other Bundles may have the same ones."""

    def pieces(self) -> sections.Pieces:
        """Its bytes. They only name the segments, so that each can be stored once."""
        index = json.dumps([self.target, [*self.images], [*self.segments], self.driver.symbols])
        images = [image.pieces() for image in self.images.values()]
        return sections.joined([[index.encode()], [self.driver.text], *images])

    @classmethod
    def read(
        cls, content: np.ndarray, segment_named: Callable[[str], np.ndarray | None]
    ) -> Bundle | None:
        """From the bytes of `pieces`. None if one of its segments is lost."""
        index, driver, *images = sections.split(content)
        target, requests, names, symbols = json.loads(index.tobytes())
        segments = {name: found for name in names if (found := segment_named(name)) is not None}
        if len(segments) < len(names):
            return None
        target = Target(*target)
        return cls(
            target._replace(features=tuple(target.features)),
            dict(zip(map(Request.from_json, requests), map(Image.read, images))),
            segments,
            Code(driver.tobytes(), symbols),
        )
