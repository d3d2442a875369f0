"""Chat templates that write tool calls, each with its syntax: small ones, and the published ones if they are there."""

from diffusion_lfm.tools.serve.calls.json_syntax import BareJsonSyntax, JsonSyntax, ListedJsonSyntax
from diffusion_lfm.tools.serve.calls.python_syntax import PythonSyntax
from diffusion_lfm.tools.serve.calls.xml_syntax import XmlSyntax
from helpers import ROOT


def chat_template(call, before="", between="", after="", ending="{{ '' }}"):
    """A template that writes each call `f` so, and a turn's calls between `before` and `after`."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}{{% endif %}}"
        "<|im_end|>{% endfor %}<|im_start|>assistant\n" + ending
    )


def python_template(string):
    arguments = "{% for k, v in f.arguments.items() %}{{ k }}={{ STRING if v is string else v }}"
    call = "{{ f.name }}(" + arguments.replace("STRING", string) + "{{ ', ' if not loop.last }}{% endfor %})"
    return chat_template(call, "<|tool_call_start|>[", ", ", "]<|tool_call_end|>")


XML_CALL = (
    "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
    "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
LISTED_CALL = """{{ raise_exception('id') if c.id | length != 9 }}{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}"""
BARE_CALL = """{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}"""
TEMPLATES = {
    "unescaped": (python_template(""""'" + v + "'" """), PythonSyntax),
    "double quotes": (python_template("""'"' + v + '"'"""), PythonSyntax),
    "escaped": (python_template("'%r' | format(v)"), PythonSyntax),
    "xml": (chat_template(XML_CALL, between="\n\n", ending="<think>"), XmlSyntax),
    "padded": (chat_template("<tool_call>\n{{ f | tojson }}\n</tool_call>", between="\n"), JsonSyntax),
    "tight": (chat_template("<tool_call>{{ f | tojson }}</tool_call>"), JsonSyntax),
    "listed": (chat_template(LISTED_CALL, "[TOOL_CALLS][", ", ", "]"), ListedJsonSyntax),
    "bare": (chat_template(BARE_CALL, between="{{ raise_exception('one') }}"), BareJsonSyntax),
}
PUBLISHED_SYNTAXES = {"LFM3": XmlSyntax, "Qwen3-Coder": XmlSyntax, "LFM2": PythonSyntax, "Qwen": JsonSyntax}
PUBLISHED_SYNTAXES |= {"meta-llama": BareJsonSyntax, "mistralai": ListedJsonSyntax}
for file in sorted((ROOT.parent / "shared/data/published").glob("*.jinja")):
    kinds = [kind for prefix, kind in PUBLISHED_SYNTAXES.items() if file.stem.startswith(prefix)]
    TEMPLATES[file.stem] = (file.read_text(encoding="utf-8"), kinds[0])
