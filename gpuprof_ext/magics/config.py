"""Defaults under ``%config GpuProf``, one trait for each option."""

from collections.abc import Iterable, Mapping
from typing import Any

import traitlets
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Configurable

from ..api.options import MEMORY, RECORDING, Option
from ..model.errors import OptionError


class _OptionTrait(traitlets.TraitType):  # type: ignore[type-arg]  # Colab's traitlets has no generics
    def __init__(self, option: Option) -> None:
        about = f"False acts as {option.flag}: {option.help}" if option.default is True else option.help
        super().__init__(option.default, allow_none=True, help=about)
        self._option = option

    def validate(self, obj: Any, value: Any) -> Any:
        try:
            self._option.value(value)
        except OptionError as error:
            raise traitlets.TraitError(str(error)) from None
        return value


GpuProf: type[Configurable] = type(
    "GpuProf",
    (Configurable,),
    {option.name: _OptionTrait(option).tag(config=True) for option in (*RECORDING, *MEMORY)},
)


def with_defaults(
    shell: InteractiveShell, options: Iterable[Option], given: Mapping[str, Any]
) -> dict[str, Any]:
    """These options as keywords: from the magic's line, or else from %config."""
    config = next(item for item in shell.configurables if isinstance(item, GpuProf))
    return {option.name: given.get(option.name, getattr(config, option.name)) for option in options}
