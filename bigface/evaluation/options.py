"""The options of an evaluation protocol, shared by Python and the command line."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from bigface.errors import InputError
from bigface.options import make_option

_MIN_VALUES = {"train_per_person": 1, "folds": 2, "repeats": 1, "min_photos": 1, "max_probes": 1, "seed": 0}


@dataclass(frozen=True)
class ProtocolOptions:
    """The protocol of an evaluation. `compare` documents each field."""

    train_per_person: int | None = make_option(None, "Train on this many images of each person. [default: half]")
    folds: int | None = make_option(None, "Cross-validate.")
    group: Any = make_option(None, "Leave out one value of this column at a time.", metavar="COLUMN")
    split: Any = make_option(None, "Train and test where this column says train and test.", metavar="COLUMN")
    repeats: int | None = make_option(None, "[default: 10 for --train-per-person on up to 25,000 images, and else 1]")
    strangers: float = make_option(0, "Keep this share of people out of the gallery.", metavar="SHARE")
    unseen: float = make_option(0, "Enrol this share of people only after training.", metavar="SHARE")
    min_photos: int = make_option(1, "Leave out people with fewer images than this.")
    max_probes: int = make_option(20_000, "Test on a random sample of this many images, if a split has more.")
    seed: int = make_option(0, "For the random splits.")

    def __post_init__(self) -> None:
        self.require_one_protocol()
        for name, min_value in _MIN_VALUES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= min_value):
                raise InputError(f"{name}={value!r} is invalid. It must be an integer of at least {min_value}.")
        for name in ("strangers", "unseen"):
            value = getattr(self, name)
            if not (isinstance(value, Real) and 0 <= float(value) < 1):
                raise InputError(f"{name}={value!r} is invalid. It must be a fraction of the people, in [0, 1).")

    def require_one_protocol(self, probes: Any = None) -> None:
        """Raise `InputError` if more than one of the mutually exclusive options, or ``probes``, is set."""
        protocols = {
            "train_per_person": self.train_per_person,
            "folds": self.folds,
            "group": self.group,
            "split": self.split,
            "probes": probes,
        }
        selected_names = [name for name, value in protocols.items() if value is not None]
        if len(selected_names) > 1:
            raise InputError(f"{' and '.join(selected_names)} are different protocols. Choose one.")
