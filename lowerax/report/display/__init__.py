"""Reports as HTML, for notebooks and for files.

It is markup, one style sheet and inline SVG: no script, no network and no other package.
"""
