"""Modules whose state is neither parameters nor buffers."""

from typing import Any

from torch import Tensor, nn


class SavedModule(nn.Module):
    """Puts what `_export_state` gives into the state_dict, and takes it from there."""

    def _export_state(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _import_state(self, state: dict[str, Tensor]) -> None:
        """Raises ValueError or TypeError if the state does not fit."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: part for name, part in self._export_state().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        held = self._export_state()
        keys = {prefix + name: name for name in held}
        state = {name: state_dict[key] for key, name in keys.items() if key in state_dict}
        missing_keys += [key for key in keys if key not in state_dict]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys]
        if not state:
            return
        try:
            self._import_state(held | state)
        except (ValueError, TypeError) as error:
            error_msgs.append(f"{prefix.rstrip('.') or type(self).__name__}: {error}")
