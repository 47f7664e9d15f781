"""Chat templates in the manner of the two families, and tools for them."""

HERMES = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function.name }}({{ c.function.arguments.city }})</tool_call>"
    "{% endfor %}{{ m.tool_call_id }}<|end|>{% endfor %}{% if add_generation_prompt %}[assistant]"
    "{% if enable_thinking is false %}<think></think>{% elif eager %}<think>\n{% endif %}{% endif %}"
)
LLAMA = (
    "{% if tools %}Environment: ipython {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}[assistant]"
)


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}


TOOLS = [
    tool("weather", city={"type": "string", "maxLength": 6}),
    tool("sum", a={"enum": [1, 2]}, b={"type": "boolean"}),
]
QUESTION = [{"role": "user", "content": "the fox"}]
