"""The files that a frozen qrt reads. Its modules need no hook: see qrt/on_demand.py."""

from pathlib import Path

import qrt
from qrt.predict.demo import demo_files

package = Path(qrt.__file__).parent

datas = [(str(file), "qrt/models") for file in demo_files()]
# The sources tell which release it is, and another Python runs the one that drives a peer.
datas += [(str(x), str(x.parent.relative_to(package.parent))) for x in package.rglob("*.py")]
