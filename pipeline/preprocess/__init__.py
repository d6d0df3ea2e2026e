"""The Beam job: read, split, profile, encode and write.

Rows never travel through Beam. Each chunk of input is parsed once and spilled to the staging
folder, and Beam's elements are small descriptions of those files. Every file is written atomically
under a name that depends only on its input, so retrying a bundle is idempotent.
"""
