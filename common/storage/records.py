"""Immutable, validated values: the form of all that is stored, sent or read from a TOML file."""

import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import ClassVar, Self

import tomli_w
from pydantic import BaseModel, ConfigDict, ValidationError

from fedslide.common.runtime.errors import InputError

FROM_USER = "from a user"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    stored_as: ClassVar[str | None] = None
    """Its kind in a `Store`, where that is not its class's name."""

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls.model_validate_json(data)

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(mode="json", exclude_none=True), multiline_strings=True)

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    @classmethod
    def from_user(cls, values: Mapping[str, object], source: object) -> Self:
        """Validate what a user wrote in `source`, naming each key that is wrong."""
        try:
            return cls.model_validate(values, context=FROM_USER)
        except ValidationError as error:
            faults = (
                f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].removeprefix('Value error, ')}".removeprefix(": ")
                for fault in error.errors()
            )
            text = "; ".join(faults).replace("Extra inputs are not permitted", "unknown key")
            unknown = (str(fault["loc"][0]) for fault in error.errors() if fault["type"] == "extra_forbidden")
            text += "".join(
                f" ({near}?)" for key in unknown for near in get_close_matches(key, cls.model_fields, 1) if near != key
            )
            raise InputError(f"{source}: {text}. Correct it and try again.") from None

    @classmethod
    def from_toml(cls, path: Path) -> Self:
        try:
            values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Check the path.") from None
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{path} is not valid TOML: {error}. Correct that line.") from None
        return cls.from_user(values, path)
