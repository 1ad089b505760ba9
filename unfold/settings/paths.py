"""Where the shipped files are: inside the package when installed from a wheel, beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_INSTALLED = (_PACKAGE / "conf").is_dir()

CONF = _PACKAGE / "conf" if _INSTALLED else _PACKAGE.parent / "conf"
PRETRAINED = _PACKAGE / "pretrained" if _INSTALLED else _PACKAGE.parent / "checkpoints" / "pretrained"
