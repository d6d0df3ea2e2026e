"""What the training rows look like, in summaries that merge."""

from collections.abc import Iterable

import numpy as np

from pipeline.features.profiles import FieldProfile, merge
from pipeline.preprocess import shards, spill
from pipeline.preprocess.job import Job

Profile = dict[str, FieldProfile]


def profile_shard(shard: shards.Shard, job: Job, cutoffs: shards.Cutoffs | None) -> list[Profile]:
    profiles: list[Profile] = []
    for table in shards.load(shard) if shard.source == "train" else ():
        training = shards.assign(table, shard, job, cutoffs) == 0
        sample = np.flatnonzero(training & shards.sampled(table, shard, job))
        profiles.append(profile := {})
        for name, kind in job.fields.items():
            values, indices = spill.distinct_of(table[name])
            counts = np.bincount(indices[training], minlength=len(values))
            profile[name] = kind.profile(values, counts, indices[sample])
    return [merge_profiles(profiles)]


def merge_profiles(profiles: Iterable[Profile]) -> Profile:
    known = [profile for profile in profiles if profile]
    return {name: merge([profile[name] for profile in known]) for name in (known or [{}])[0]}
