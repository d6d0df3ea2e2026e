"""The Beam job: read, split, profile, encode and write.

Rows never travel through Beam. Each chunk of input is parsed once and spilled to the staging
folder; the elements are small descriptions of those files. Every file has a name fixed by its
input and appears whole, so a retried bundle only writes the same file again.
"""
