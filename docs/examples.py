"""Shows the examples at the end of each docstring as code."""

import re

import griffe


class FencedExamples(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            fenced = r"```python\n\g<0>\n```"
            obj.docstring.value = re.sub(r"(?ms)^>>> .*", fenced, obj.docstring.value)
