"""Made-up chat templates, each of which looks far in a way that released ones do."""

from tests.support.tokenizers import HEADER, THINKING

# Searches backwards, and passes over a user's message that starts with "!".
BACKWARDS = (
    "{% set seen = namespace(looking=true, user=messages | length - 1) %}"
    "{% for m in messages[::-1] %}{% set at = messages | length - 1 - loop.index0 %}"
    "{% if seen.looking and m.role == 'user' and not m.content.startswith('!') %}"
    "{% set seen.looking = false %}{% set seen.user = at %}{% endif %}{% endfor %}"
) + THINKING.partition("{% endfor %}")[2]

# Reads text through a macro that counts images, and refuses a conversation with no query.
COUNTING = (
    "{% set pictures = namespace(n=0) %}"
    "{% macro show(text) %}{% if '*' in text %}{% set pictures.n = pictures.n + 1 %}"
    "{% if add_vision_id %}{{ pictures.n }}{% endif %}{% endif %}{{ text }}{% endmacro %}"
    "{% if not messages %}{{ raise_exception('empty') }}{% endif %}"
    "{% set seen = namespace(looking=true, user=messages | length - 1) %}"
    "{% for m in messages[::-1] %}{% set at = messages | length - 1 - loop.index0 %}"
    "{% if seen.looking and m.role == 'user' %}{% set said = show(m.content) | trim %}{% if said != '!' %}"
    "{% set seen.looking = false %}{% set seen.user = at %}{% endif %}{% endif %}{% endfor %}"
    "{% if seen.looking %}{{ raise_exception('no query') }}{% endif %}"
) + THINKING.partition("{% endfor %}")[2].replace("{{ m.content }}", "{{ show(m.content) }}")

# Drops a call's reasoning once an answer follows, and heads a result with the name of the tool that was called.
AHEAD = (
    "{% macro count(all) %}{% set tally = namespace(n=0) %}"
    "{% for each in all %}{% set tally.n = tally.n + 1 %}{% endfor %}{{ tally.n }}{% endmacro %}"
    "{% if tools %}{{ '<|im_start|>system\\n' + count(tools) + tools | tojson + '<|im_end|>\\n' }}{% endif %}"
    "{% set called = namespace(tool='') %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.role == 'assistant' %}{% if m.tool_calls %}"
    "{% set answer = namespace(follows=false) %}{% for n in messages[loop.index:] %}"
    "{% if n.role == 'assistant' and 'tool_calls' not in n %}{% set answer.follows = true %}{% endif %}{% endfor %}"
    "{% if m.reasoning_content and not answer.follows %}{{ '<think>' + m.reasoning_content + '</think>' }}{% endif %}"
    "{{ '<tool_call>' + m.tool_calls[0].function | tojson + '</tool_call>' }}"
    "{% set called.tool = m.tool_calls[0].function.name %}"
    "{% elif loop.last %}{% if m.reasoning_content %}{{ '<think>' + m.reasoning_content + '</think>' }}{% endif %}"
    "{{ m.content }}{% else %}{{ m.content }}{% set called.tool = '' %}{% endif %}"
    "{% else %}{% if called.tool %}{{ called.tool }}: {% endif %}{{ m.content }}{% endif %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}" + HEADER
)
