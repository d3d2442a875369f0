"""What a JSON schema or a scaffold forbids and forces.

A schema becomes a grammar in four steps. `schemas` reads it, `document` indexes and checks it, `narrowing` rewrites it
in the keywords that llguidance enforces, and `compiler` hands it to llguidance. Where that grammar lacks a spelling,
`answers` writes another from the schema's `shapes`. While decoding, a guide (`guides`) follows the grammar (`grammar`),
and keeps a valid ending in reserve (`closing`). `validation` checks the result.
"""
