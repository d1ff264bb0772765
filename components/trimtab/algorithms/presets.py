"""The presets for `rl.algorithm`.

All but `sampo_plus` are from ARLArena (arXiv 2602.21534) and RAGEN (arXiv 2504.20073). Each lists
only what differs from the default settings, which are GRPO.
"""

from typing import Any

from trimtab.algorithms.settings import BY_EPISODE, NEEDS_CRITIC, NEEDS_TURNS
from trimtab.utils.settings import suggest

_BY_ROW = {"aggregation": "seq-mean-token-mean"}
_GSPO = {"name": "gspo", **_BY_ROW}
_CISPO = {"name": "cispo"}
_SAPO = {"name": "sapo"}
_MASK = {"seq_mask_delta": 0.003}
_GIGPO = {"name": "gigpo"}
_DYNAMIC = {"name": "dynamic"}
_GAE = {"name": "gae"}
_STARPO = {"unit": "trajectory", "loss": _BY_ROW, "kl": {"placement": "reward", "coef": 0.001}}

PRESETS: dict[str, dict[str, Any]] = {
    "sampo": {"loss": _GSPO, "advantage": _GIGPO, "filter": _DYNAMIC},
    "sampo_plus": {
        "loss": _GSPO | {"clip_low": 0.3, "clip_high": 0.5, "clip_by_length": True},
        "advantage": {"name": "graph"},
        # This drops only the groups of equal scores. Unlike the dynamic filter, it costs no steps.
        "filter": {"name": "variance", "rule": "min_p", "value": 0.0, "drop_zero": True},
        "kl": {"coef": 0.0},
        "replay": {"ratio": 1.0},
        # Training on replies that are already likely would drive the entropy to zero.
        "max_reply_prob": 0.9,
    },
    "grpo": {},
    "grpo_st": {"loss": _BY_ROW},
    "gspo": {"loss": _GSPO},
    "cispo": {"loss": _CISPO},
    "sapo": {"loss": _SAPO},
    "cispo+mask": {"loss": _CISPO | _MASK},
    "sapo+mask": {"loss": _SAPO | _MASK},
    "gigpo": {"advantage": _GIGPO},
    "empg": {"advantage": {"name": "empg"}},
    "dapo_grpo": {"filter": _DYNAMIC},
    "dapo_gigpo": {"advantage": _GIGPO, "filter": _DYNAMIC},
    "starpo_ppo": {**_STARPO, "advantage": _GAE},
    "starpo_grpo": _STARPO,
    "starpo_s": {
        "unit": "trajectory",
        "loss": {**_BY_ROW, "clip_high": 0.28},
        "advantage": _GAE,
        "filter": {"name": "variance"},
        "kl": {"coef": 0.0},
    },
}

# Some defaults belong to a variant, whatever the preset: GSPO's bounds are far too tight for PPO.
_VARIANT_DEFAULTS: dict[tuple[str, str], dict[str, Any]] = {
    ("loss", "gspo"): {"clip_low": 0.003, "clip_high": 0.004},
    ("loss", "cispo"): {"clip_low": 1.0},
    ("advantage", "gae"): {"gamma": 1.0},
    ("advantage", "bilevel_gae"): {"gamma": 1.0, "reward_at": "turn"},
    ("kl", "reward"): {"estimator": "k1"},
}
_VARIANT_KEYS = {"loss": "name", "advantage": "name", "filter": "name", "kl": "placement"}
_SECTIONS = (*_VARIANT_KEYS, "replay")


def apply_preset(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """Returns the user's settings, with the preset's values wherever the user gave none."""
    if name not in PRESETS:
        hint = suggest(name.lower().replace("+", "_plus"), [*PRESETS])
        raise ValueError(f"unknown algorithm '{name}'. {hint}")
    preset, merged = PRESETS[name], dict(given)
    for part in _SECTIONS:
        overrides = {} if given.get(part) is None else given[part]
        merged[part] = (
            _merge(part, preset.get(part, {}), overrides)
            if isinstance(overrides, dict)
            else overrides
        )
    if isinstance(advantage := merged["advantage"], dict):
        estimator = advantage.get("name", "grpo")
        unit = "trajectory" if estimator in NEEDS_CRITIC else preset.get("unit", "turn")
        merged.setdefault("unit", "turn" if estimator in NEEDS_TURNS else unit)
        if merged["unit"] == "trajectory" and estimator in BY_EPISODE:
            advantage.setdefault("stats_over", "episode")
        if merged["unit"] == "trajectory":  # A preset's replay needs rows that are turns.
            merged["replay"] = given.get("replay")
        elif "max_reply_prob" in preset:
            merged.setdefault("max_reply_prob", preset["max_reply_prob"])
    return merged


def _merge(part: str, preset: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    variant = str((preset | overrides).get(_VARIANT_KEYS.get(part, "")))
    if part == "loss" and variant not in ("None", preset.get("name", "ppo")):
        preset = {key: value for key, value in preset.items() if not key.startswith("clip_")}
    if part == "filter" and variant != preset.get("name"):
        preset = {}
    return _VARIANT_DEFAULTS.get((part, variant), {}) | preset | overrides
