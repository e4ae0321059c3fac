"""Show a cell and its verdict: as text, HTML, pandas tables, a dashboard or a Perfetto trace.

For the dashboard, `model` gathers the `timeline` and the `panels` into the JSON that `schema` describes. The scripts in
`static` draw it, in a notebook widget (`dashboard`) or in an offline file (`page`). A notebook saves its `picture`.
"""
