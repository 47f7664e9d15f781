"""Writes chat prompts for `specpool train-draft`, from templates and word lists that no benchmark uses."""

import argparse
import json
import random
import re
from pathlib import Path

MOST_PROMPTS = 20_000

_WORDS = {
    "subject": """coral reefs|inflation|the printing press|earthquakes|sleep|jazz|recycling|the Silk Road|antibiotics
        |black holes|democracy|wind power|the immune system|ancient Egypt|supply chains|glaciers|memory|photography
        |encryption|rainforests|the Industrial Revolution|gravity|insurance|fermentation|satellites|copyright|deserts
        |evolution|the Renaissance|batteries|public transport|nutrition|hurricanes|machine translation|taxes|opera
        |the Roman Republic|genetics|urban planning|magnetism|trade unions|soil erosion|advertising|the Moon|radio
        |probability|whales|architecture|databases|the Cold War|meditation|plastics|elections|lighthouses|mushrooms""",
    "person": """a nurse|a retired teacher|a new manager|a farmer|a first-year student|a journalist|a shop owner
        |a software tester|a tourist|a parent of twins|an engineer|a musician|a night guard|an accountant|a pilot
        |a volunteer|a chef|a historian|a carpenter|a lawyer""",
    "goal": """save for a house|learn Portuguese|run a first race|prepare for an interview|move to another city
        |stop putting things off|grow tomatoes|speak in public|start a small business|read more books|adopt a dog
        |cut the heating bill|learn to draw|work from home|plan a wedding|pay off a loan|sleep better|change careers
        |organize a garage|study for an exam|make new friends|repair an old chair|cook for ten people|back up photos""",
    "place": """Lisbon|Nairobi|Kyoto|Peru|Iceland|Montreal|Vietnam|Morocco|Edinburgh|New Zealand|Mumbai|Chicago|Greece
        |Seoul|Patagonia|Prague|Mexico City|Norway|Istanbul|Tasmania""",
    "setting": """an empty station|a flooded village|a night market|a mountain hut|a space freighter|a locked museum
        |a fishing boat|a winter fair|an old cinema|a border town|a hospital roof|an orchard""",
    "thing": """a brass key|a torn letter|a broken watch|a red umbrella|a stray cat|a forged ticket|a jar of coins
        |a violin|a paper lantern|a wrong number|a missing boot|a notebook""",
    "product": """a water bottle|a standing desk|a budgeting app|a rain jacket|a coffee grinder|a board game|a tent
        |a reading lamp|a pair of headphones|a language course|an electric kettle|a backpack""",
    "food": """lentils|rice|eggs|spinach|chicken|potatoes|tofu|apples|salmon|chickpeas|noodles|carrots|cheese|oats""",
    "tone": """friendly|formal|playful|calm|persuasive|brief|enthusiastic|serious""",
    "reason": """move a meeting|ask for a refund|report a leak|thank them for their help|decline an offer
        |request a reference|apologize for a delay|ask for a day off|follow up on an invoice|propose a new project""",
    "language": """Python|JavaScript|Java|C|Go|Rust|Ruby|TypeScript""",
    "task": """counts the vowels in a string|removes duplicates from a list|checks whether a year is a leap year
        |converts Celsius to Fahrenheit|finds the longest word in a sentence|sums the digits of a number
        |reads a file and counts its lines|transposes a matrix|validates a postal code|computes a moving average
        |groups words by their first letter|formats seconds as hours and minutes|flattens a nested list
        |rotates an array|tests whether brackets are balanced|capitalizes each word|finds the mode of some numbers""",
    "concept": """recursion|a hash table|a race condition|unit testing|garbage collection|a REST API|inheritance
        |version control|caching|a closure|an index in a database|exception handling|a message queue|a container""",
    "table": """orders|employees|flights|students|invoices|sensors|tickets|patients""",
    "name": """Amara|Bruno|Chen|Dalia|Emil|Farah|Goran|Hana|Idris|Jolene|Kofi|Lucia|Mateo|Noor|Oskar|Priya""",
    "items": """pencils|stamps|bricks|muffins|seedlings|marbles|tickets|candles|tiles|postcards""",
    "tongue": """French|Spanish|Italian|Dutch|Portuguese""",
    "event": """missed the last bus|finished the report early|found the office closed|sold the old piano
        |opened a second shop|lost the spare keys|won the regional prize|cancelled the trip|repainted the kitchen""",
    "cause": """the storm had cut the power|prices had risen again|nobody had answered the phone|a friend had insisted
        |the schedule had changed|the team had worked all weekend|the road was being repaired""",
    "day": """Monday|Tuesday|Wednesday|Thursday|Friday|Saturday|Sunday""",
    "few": """two|three|four|six""",
    "number": "|".join(map(str, range(2, 60))),
}
_TEMPLATES = (
    "What should <person> know about <subject>?",
    "Give me <few> surprising facts about <subject>.",
    "Is there any connection between <subject> and <subject>?",
    "Why do people study <subject>? Answer in <few> sentences.",
    "Outline a <tone> lecture on <subject>.",
    "How has our understanding of <subject> changed over time?",
    "I am <person> and I want to <goal>. Where do I begin?",
    "Make a plan for <few> weeks that helps me <goal>.",
    "What are the pros and cons of trying to <goal> in <place>?",
    "I have <few> days in <place>. What should I see?",
    "Compare life in <place> with life in <place>.",
    "Tell <person> about the history and culture of <place>.",
    "Write the opening of a tale about <person> who finds <thing> in <setting>.",
    "Compose a <tone> poem about <thing> and <setting>.",
    "Write a dialogue in which <person> and <person> disagree about <subject>.",
    "You are <person> in <setting>. Describe your day.",
    "Write a <tone> advertisement for <product>.",
    "Review <product> from the point of view of <person>.",
    "What can I cook with <food>, <food> and <food>?",
    "Write a <tone> message to <name> to <reason>.",
    "In <language>, implement a function that <task>.",
    "Show <language> code that <task>, and a test for it.",
    "What is <concept>? Give an example in <language>.",
    "How would you describe <concept> to <person>?",
    "Write an SQL query that returns the <number> newest rows of the table <table>.",
    "<name> has <number> <items> and gets <number> more each day for <few> days. How many are there then?",
    "A box holds <number> <items> and costs $<number>. What do <few> boxes cost? Show your working.",
    "Solve <number>x + <number> = <number> for x.",
    'Put this into <tongue>: "On <day>, <name> <event> because <cause>."',
    'Rewrite this in a <tone> tone: "<name> <event> on <day>, since <cause>."',
    "On <day>, <name> <event> because <cause>. Later, <name> <event> in <place>. Sum this up, and say why it happened.",
    "Turn this into JSON: <name>, <person> from <place>, ordered <number> <items> on <day>.",
)


def prompts(count: int, seed: int) -> list[str]:
    """All different."""
    chance, made = random.Random(seed), dict[str, None]()
    words = {name: [word.strip() for word in text.split("|")] for name, text in _WORDS.items()}
    while len(made) < count:
        made[re.sub(r"<(\w+)>", lambda slot: chance.choice(words[slot[1]]), chance.choice(_TEMPLATES))] = None
    return list(made)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="JSON lines; it must not exist")
    parser.add_argument("--count", type=int, default=4000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not 1 <= args.count <= MOST_PROMPTS:
        parser.error(f"--count must be from 1 to {MOST_PROMPTS}")
    try:
        with args.output.open("x") as file:
            for text in prompts(args.count, args.seed):
                print(json.dumps({"messages": [{"role": "user", "content": text}]}), file=file)
    except OSError as error:
        parser.error(f"cannot write {args.output}: {error.strerror}")
