"""The models of `--model` and of the file, loaded, with their pools and rules."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from baton.errors import StartError
from baton.settings import ModelSettings, SchedulerSettings
from baton_scheduler.config.document import Document, Key
from baton_scheduler.config.schema import ModelSection, Pooling, RuleSection
from baton_scheduler.model import load_model
from baton_scheduler.policy.routing import Rule
from baton_scheduler.policy.workers import DEFAULT_POOL
from baton_scheduler.validation import ServedModel

UNBOUNDED = 2**63


class ModelEntry(NamedTuple):
    pools: Mapping[str, ServedModel]  # what each runs; the default pool runs the model itself
    rules: tuple[Rule, ...] = ()


class ModelReader:
    """Loads a checkpoint once. So a reload is quick, and a branch that has moved does not change a running pool."""

    def __init__(self, model: ModelSettings, settings: SchedulerSettings) -> None:
        self._model, self._settings = model, replace(settings, api_key=None)
        self._loaded: dict[tuple[ModelSettings, SchedulerSettings], ServedModel] = {}

    def read(self, document: Document | None, tenants: Collection[str]) -> dict[str, ModelEntry]:
        """By the names that clients use, that of `--model` first. May download. Raises StartError."""
        first = self._first_name
        if document is None:
            return {first: ModelEntry({DEFAULT_POOL: self._load(self._model, self._settings)})}
        content = document.content
        if first in content.models:
            raise document.error(("models", first), "is the name of --model, whose pools and rules go at the top")
        sections: dict[Key, Pooling] = {(): content, **{("models", n): each for n, each in content.models.items()}}
        rules = {key: _read_rules(section, key, document, tenants) for key, section in sections.items()}

        models: dict[str, ModelEntry] = {}
        for key, section in sections.items():
            pools = self._read_pools(section, key, document)
            _check_distinct(pools, models, key, document)
            models[pools[DEFAULT_POOL].name] = ModelEntry(pools, rules[key])
        used = {id(served) for model in models.values() for served in model.pools.values()}
        self._loaded = {source: served for source, served in self._loaded.items() if id(served) in used}
        return models

    def _read_pools(self, section: Pooling, key: Key, document: Document) -> dict[str, ServedModel]:
        def load(source: ModelSettings, place: Key) -> ServedModel:
            try:
                return self._load(source, settings)
            except StartError as error:
                if not place:
                    raise
                raise document.error(place, f"cannot be loaded: {error}") from None

        model, settings = self._model, replace(self._settings, served_model_name=self._first_name)
        if isinstance(section, ModelSection):
            model = ModelSettings(section.model, section.revision, section.load_format, section.max_model_len)
            limits = section.model_dump(include={"max_input_tokens", "max_output_tokens"}, exclude_unset=True)
            settings = replace(settings, served_model_name=str(key[-1]), **limits)
        pools = {DEFAULT_POOL: load(model, key)}
        for name, pool in section.pools.items():
            source = model
            if pool.model or pool.revision:
                if name == DEFAULT_POOL:
                    raise document.error((*key, "pools", name), "runs the model itself; give this pool another name")
                source = replace(model, model=pool.model or model.model, revision=pool.revision)
            pools[name] = load(source, (*key, "pools", name))
        return pools

    @property
    def _first_name(self) -> str:
        return self._settings.served_model_name or self._model.model

    def _load(self, model: ModelSettings, settings: SchedulerSettings) -> ServedModel:
        if (model, settings) not in self._loaded:
            self._loaded[model, settings] = load_model(model, settings)
        return self._loaded[model, settings]


def _read_rules(section: Pooling, key: Key, document: Document, tenants: Collection[str]) -> tuple[Rule, ...]:
    pools = dict.fromkeys((DEFAULT_POOL, *section.pools))
    rules = []
    for index, rule in enumerate(section.rules):
        place = (*key, "rules", index)
        for name in rule.pools:
            if name not in pools:
                raise document.error((*place, "pools", name), f"is no pool of this model, which has {', '.join(pools)}")
        for number, name in enumerate(rule.tenants or ()):
            if name not in tenants:
                raise document.error((*place, "tenants", number), "names no tenant")
        if not any(rule.pools.values()):
            raise document.error((*place, "pools"), "must give a pool a weight above 0")
        rules.append(
            Rule(
                weights={name: weight for name, weight in rule.pools.items() if weight},
                tenants=None if rule.tenants is None else frozenset(rule.tenants),
                prompt_tokens=_bounds(rule, "prompt_tokens", place, document),
                output_tokens=_bounds(rule, "output_tokens", place, document),
                fall_back=rule.fall_back,
            )
        )
    return tuple(rules)


def _bounds(rule: RuleSection, name: str, place: Key, document: Document) -> range:
    bounds = range(getattr(rule, f"min_{name}") or 0, (getattr(rule, f"max_{name}") or UNBOUNDED) + 1)
    if not bounds:
        raise document.error((*place, f"min_{name}"), f"is above max_{name}, so no request could match")
    return bounds


def _check_distinct(
    pools: Mapping[str, ServedModel], others: Mapping[str, ModelEntry], key: Key, document: Document
) -> None:
    """A worker says only which checkpoint it runs, and in which pool."""
    for name, other in others.items():
        for pool, served in pools.items():
            twin = other.pools.get(pool)
            if twin and (twin.source, twin.identity) == (served.source, served.identity):
                raise document.error(key, f"runs the same checkpoint as {name}, so no worker could be pinned to one")
