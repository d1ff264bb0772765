"""The methods of ARLArena (arXiv 2602.21534), as departures from the defaults, which are GRPO."""

from typing import Any

from trimtab.section import suggest

_BY_ROW = {"aggregation": "seq-mean-token-mean"}
_GSPO = {"name": "gspo", **_BY_ROW}
_CISPO = {"name": "cispo"}
_SAPO = {"name": "sapo"}
_MASK = {"seq_mask_delta": 0.003}
_GIGPO = {"name": "gigpo"}
_DYNAMIC = {"name": "dynamic"}

PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "sampo": {"loss": _GSPO, "advantage": _GIGPO, "filter": _DYNAMIC},
    "grpo": {},
    "grpo_st": {"loss": _BY_ROW},
    "gspo": {"loss": _GSPO},
    "cispo": {"loss": _CISPO},
    "sapo": {"loss": _SAPO},
    "cispo+mask": {"loss": _CISPO | _MASK},
    "sapo+mask": {"loss": _SAPO | _MASK},
    "gigpo": {"advantage": _GIGPO},
    "dapo_grpo": {"filter": _DYNAMIC},
    "dapo_gigpo": {"advantage": _GIGPO, "filter": _DYNAMIC},
}

# Bounds go with the loss, not the preset: GSPO's would strangle PPO, and PPO's never bind GSPO.
_BOUNDS = {"gspo": {"clip_low": 0.003, "clip_high": 0.004}, "cispo": {"clip_low": 1.0}}


def apply_preset(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """The user's settings, with the preset's values wherever the user gave none."""
    if name not in PRESETS:
        raise ValueError(f"unknown algorithm '{name}'. {suggest(name, [*PRESETS])}")
    merged = dict(given)
    for part, preset in PRESETS[name].items():
        own = {} if given.get(part) is None else given[part]
        merged[part] = preset | own if isinstance(own, dict) else own
    if isinstance(loss := merged.get("loss"), dict):
        merged["loss"] = _BOUNDS.get(str(loss.get("name")), {}) | loss
    return merged
