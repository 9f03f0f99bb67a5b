"""The files that a frozen qrt reads. Its modules need no hook: see qrt/on_demand.py."""

from qrt.diagnose.peer import worker
from qrt.predict.demo import demo_files

datas = [(str(file), "qrt/models") for file in demo_files()]
datas.append((worker.__file__, "qrt/diagnose/peer"))  # Another Python runs it.
