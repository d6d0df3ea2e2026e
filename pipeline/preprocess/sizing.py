"""Builds the schema from the profiles: the embedding rows and slots of each field."""

from pipeline.config import limits
from pipeline.errors import UserError
from pipeline.features.cross import boundaries_of
from pipeline.features.keys import FIRST_VOCABULARY_ID
from pipeline.features.schema import Field, Schema
from pipeline.preprocess.admission import AdmittedRange, write_keys
from pipeline.preprocess.job import PreprocessJob
from pipeline.preprocess.profile import Profile, has_rows


def make_schema(
    profile: Profile | None, job: PreprocessJob, decided: list[AdmittedRange]
) -> Schema:
    if not (job.earlier or has_rows(profile)):
        raise UserError(
            "no rows are left for training. Give more rows, or smaller data.split shares"
        )
    if job.frozen and not decided:
        return job.frozen
    fields = job.frozen.fields if job.frozen else _new_fields(profile or {}, job)
    vocabularies = {
        name: {"key_set": key_set, "table_rows": FIRST_VOCABULARY_ID + key_set.admitted}
        | {"settings": job.fields[name]}
        for name, key_set in write_keys(decided, job).items()
    }
    schema = Schema.of([field.model_copy(update=vocabularies.get(field.name)) for field in fields])
    if schema.table_rows > limits.TABLE_ROWS:
        raise UserError(
            f"the fields need {schema.table_rows:,} embedding rows; the limit is "
            f"{limits.TABLE_ROWS:,}. Lower their max_ids or buckets"
        )
    if len(schema.slot_fields) > limits.SLOTS:
        raise UserError(
            f"a row needs {len(schema.slot_fields):,} slots; the limit is {limits.SLOTS:,}. "
            "Lower max_values of the multi fields"
        )
    return schema


def _new_fields(profile: Profile, job: PreprocessJob) -> list[Field]:
    kinds = job.fields.items()
    fields = [Field(name=name, settings=kind, **kind.size(profile[name])) for name, kind in kinds]
    boundaries = boundaries_of(job.fields, profile)
    for index, field in enumerate(fields):
        own = {part: boundaries[part] for part in field.settings.parts if part in boundaries}
        fields[index] = field.model_copy(update={"crossed_boundaries": own})
    return sorted(fields, key=lambda field: (field.settings.order, bool(field.knots), field.name))
