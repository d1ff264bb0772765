"""Keeps fingerprints equal to those of the first release, so that an upgrade reruns nothing.

The first release hashed Trimtab's own source, and every setting with its default. Those hashes are
now part of users' `dvc.lock` files, run caches, model cards, checkpoint names and arena folders.
The constants here take the place of the source, and must never be changed or extended.
"""

from contextlib import suppress
from inspect import get_annotations
from typing import Any

from pydantic import BaseModel, ValidationError

from trimtab.envs.registry import BUILT_IN
from trimtab.utils.hashing import digest
from trimtab.utils.source_hash import hash_reference, is_trimtab

STAGE_HASHES = {
    "tasks": "3304c4084eb87864",
    "collect": "f09e7aee535c79f4",
    "validate_demos": "586a6713f3cb3a1d",
    "sft": "678e3ed280ed158f",
    "validate_rollouts": "2a9e9a4ae3746b81",
    "rl": "95d04ffcb82508c2",
    "evaluate": "eca0f1ad900ef983",
}
ARENA_HASH = "eabe915259486333"
_PLUGIN_HASHES = {
    "frozenlake": "997959417cf72768",
    "sokoban": "cb1234fc97cc7fa8",
    "bandit": "c4444797267b3889",
    "alfworld": "b6596e1be7497e91",
    "webshop": "5faac8fa50eaa15f",
    "math": "acda69a42225e67f",
    "gymnasium": "83277bb28328c3ca",
    "openenv": "2f47d67fe4484e89",
    "trimtab.algorithms.losses": "35540d769170c022",
    "trimtab.algorithms.advantages": "d7058bf4cf0fde63",
}

# The keys that each section had. Those of `rewards` are the keys of one reward.
_SECTION_KEYS = {
    "env": "name tasks",
    "tasks": "train validation test draw validation_share test_share split_by",
    "model": "name revision scratch warm_start",
    "model.scratch": "layers width heads init_std tokens",
    "prompt": "format thinking history system actions_per_turn max_history_characters forbid_cjk",
    "rollout": "max_turns max_actions max_prompt_tokens max_reply_tokens temperature "
    "max_error_share",
    "rewards": "weight function judge per",
    "rewards.judge": "model prompt endpoint task_fields",
    "collect": "source teacher logs replies tasks attempts temperature constrained think_tokens "
    "require_success min_score min_valid_share",
    "collect.teacher": "model endpoint options",
    "validate_demos": "min_episodes max_duplicate_share",
    "sft": "engine processes lora learning_rate weight_decay max_grad_norm epochs batch_rows "
    "warmup_share",
    "sft.lora": "rank alpha targets",
    "validate_rollouts": "groups group_size min_valid_format max_truncated max_errors min_contrast",
    "rl": "unit loss advantage filter kl correction entropy_coef entropy_floor growing_clip engine "
    "processes lora learning_rate weight_decay max_grad_norm algorithm iterations env_steps groups "
    "group_size minibatch_rows online_k passes max_staleness critic diagnostics guard "
    "stall_iterations validation",
    "rl.loss": "name options clip_low clip_high dual_clip tau_pos tau_neg seq_mask_delta "
    "aggregation",
    "rl.advantage": "name options stats_over norm format_penalty gamma omega similarity k k_next "
    "zeta lam turn_gamma reward_at critic_share baseline_decay clip",
    "rl.filter": "name tolerance warmup max_rounds rule value drop_zero",
    "rl.kl": "placement estimator coef",
    "rl.correction": "name bound",
    "rl.entropy_floor": "nats rate max_coef",
    "rl.growing_clip": "start iterations",
    "rl.lora": "rank alpha targets",
    "rl.critic": "learning_rate value_clip",
    "rl.diagnostics": "high_entropy reasoning_every reasoning_prompts reasoning_samples",
    "rl.guard": "action min_drop max_rollbacks rate_factor solved_success",
    "rl.validation": "temperature episodes_per_task every",
    "evaluate": "temperature episodes_per_task",
}
_ENV_KEYS = {
    "frozenlake": "size ice_share slippery view",
    "sokoban": "size boxes search_depth levels symbols",
    "bandit": "setting train_arms test_arms safe_payout risky_payout risky_chance draws",
    "alfworld": "data",
    "webshop": "data catalogue goals split goals_per_product nouns view page_size",
    "math": "sandbox seconds memory_mb",
    "gymnasium": "instructions success_return deterministic id kwargs actions view",
    "openenv": "instructions success_return deterministic action_field observation_field",
}
_ENV_NAMES = {reference.partition(":")[0]: name for name, reference in BUILT_IN.items()}


def hash_plugin(reference: str) -> str:
    """Hashes the code that a setting names. For Trimtab's own code, the hash is a constant."""
    module = reference.rpartition(":")[0]
    if not is_trimtab(module):
        return hash_reference(reference)
    name = _ENV_NAMES.get(module, module)
    return _PLUGIN_HASHES.get(name) or digest(name)


def dump_for_hashing(settings: BaseModel, name: str) -> Any:
    """Dumps one top-level section as JSON, without the newer settings that are at their default."""
    value = getattr(settings, name)
    dumped = settings.model_dump(mode="json", include={name})[name]
    if isinstance(value, BaseModel):
        _drop_new_defaults(value, (), dumped, name)
    elif isinstance(value, dict):
        for key, section in value.items():
            _drop_new_defaults(section, (), dumped[key], name)
    return dumped


def _drop_new_defaults(
    root: BaseModel, path: tuple[str, ...], dumped: dict[str, Any], name: str
) -> None:
    section = _lookup(root, path)
    released = _SECTION_KEYS.get(".".join((name, *path)), "").split()
    for base in type(section).__mro__:
        released += _ENV_KEYS.get(_ENV_NAMES.get(base.__module__, ""), "").split()
    for key in type(section).model_fields:
        if key not in dumped or not _is_declared_by_trimtab(type(section), key):
            continue
        if key not in released and _is_default(root, (*path, key)):
            del dumped[key]
        elif isinstance(getattr(section, key), BaseModel):
            _drop_new_defaults(root, (*path, key), dumped[key], name)


def _is_declared_by_trimtab(kind: type[BaseModel], key: str) -> bool:
    return is_trimtab(
        next(base for base in kind.__mro__ if key in get_annotations(base)).__module__
    )


def _is_default(root: BaseModel, path: tuple[str, ...]) -> bool:
    """Says whether leaving the key out gives the same value. A preset may supply that value."""
    if path[-1] not in _lookup(root, path[:-1]).model_fields_set:
        return True
    excluded: Any = True
    for key in reversed(path):
        excluded = {key: excluded}
    with suppress(ValidationError):  # The key is required.
        without = root.model_validate(root.model_dump(exclude_unset=True, exclude=excluded))
        return bool(_lookup(without, path) == _lookup(root, path))
    return False


def _lookup(section: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        section = getattr(section, key)
    return section
