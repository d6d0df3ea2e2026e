# The image for Beam's workers. The launcher needs the same versions of Python and Beam.
FROM apache/beam_python3.11_sdk:2.79.0

COPY pyproject.toml constraints.txt README.md LICENSE /deepxfm/
COPY fm_layers /deepxfm/fm_layers
COPY pipeline /deepxfm/pipeline
RUN pip install --no-cache-dir --constraint /deepxfm/constraints.txt /deepxfm
