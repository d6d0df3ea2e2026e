"""From a profile to a schema: how many rows and slots each field gets."""

from pipeline.config import limits
from pipeline.errors import UserError
from pipeline.features.schema import Field, Schema
from pipeline.preprocess.job import Job
from pipeline.preprocess.profile import Profile


def make_schema(profile: Profile, job: Job) -> Schema:
    if not next(iter(profile.values())).rows:
        raise UserError(
            "no rows are left for training. Give more rows, or smaller data.split shares"
        )
    if job.frozen:
        return job.frozen
    fields, offset = [], 0
    for name in sorted(job.fields, key=lambda name: (job.fields[name].order, name)):
        kind = job.fields[name]
        fields.append(Field(name=name, settings=kind, offset=offset, **kind.size(profile[name])))
        offset += fields[-1].table_rows
    schema = Schema(fields=fields)
    if schema.table_rows > limits.TABLE_ROWS:
        raise UserError(
            f"the fields need {offset:,} table rows; the limit is {limits.TABLE_ROWS:,}"
        )
    if len(schema.slot_fields) > limits.SLOTS:
        raise UserError(
            f"a row needs {len(schema.slot_fields):,} slots; the limit is {limits.SLOTS:,}. "
            "Lower max_values of the multi fields"
        )
    return schema
