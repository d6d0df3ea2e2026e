"""Profiles the training rows of each shard, and merges the profiles."""

from collections.abc import Iterable

import numpy as np

from pipeline.features.profiles import FieldProfile, merge
from pipeline.preprocess import shards, spill
from pipeline.preprocess.admission import SortedKeys, spill_sorted_keys
from pipeline.preprocess.job import PreprocessJob

Profile = dict[str, FieldProfile]


def profile_shard(
    shard: shards.Shard, job: PreprocessJob, cutoffs: shards.Cutoffs | None
) -> tuple[Profile, list[SortedKeys]]:
    """Profile a shard, and spill its keys for building the vocabularies.

    The keys of held-out rows are spilled too, because those rows are learned later.
    """
    profiles: list[Profile] = []
    held_out: list[Profile] = []
    admissions = job.admissions
    for table in shards.load(shard) if shard.source == "train" else ():
        splits = shards.assign(table, shard, job, cutoffs)
        training, held = np.flatnonzero(splits == 0), np.flatnonzero(splits > 0)
        sample = np.flatnonzero((splits == 0) & shards.sampled(table, shard, job))
        profiles.append({})
        held_out.append({})
        for name, kind in job.fields.items():
            values, indices = spill.distinct_of(table[name])
            counts = np.bincount(indices[training], minlength=len(values))
            profiles[-1][name] = kind.profile(values, counts, indices[sample])
            if name in admissions and len(held):
                counts = np.bincount(indices[held], minlength=len(values))
                held_out[-1][name] = kind.profile(values, counts, held[:0])
    profile = merge_profiles(profiles)
    counted = [(name, True, profile[name]) for name in profile if name in admissions]
    counted += [(name, job.learn_all, each) for name, each in merge_profiles(held_out).items()]
    runs = spill_sorted_keys(counted, f"{job.scratch}/keys/{shard.source}.{shard.number}.arrow")
    with_vocabulary = (name for name in profile if job.fields[name].admission)
    return profile | {name: profile[name].sketched() for name in with_vocabulary}, runs


def has_rows(profile: Profile | None) -> bool:
    return any(field.rows for field in (profile or {}).values())


def merge_profiles(profiles: Iterable[Profile]) -> Profile:
    known = [profile for profile in profiles if profile]
    if not known:
        return {}
    return {name: merge([profile[name] for profile in known]) for name in known[0]}
