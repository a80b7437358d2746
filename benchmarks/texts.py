"""What generation is timed on. Speculation would flatter random ids, since a model soon loops on them."""

_CODE = '''def total_price(items, tax_rate):
    """Return the price of all items, with tax."""
    total = 0
    for item in items:
        if item.quantity > 0:
            total += item.price * item.quantity
    tax = total * tax_rate
    return round(total + tax, 2)
'''
_CLASS = """class Stack:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)

    def pop(self):
        if not self.items:
            raise IndexError("the stack is empty")
        return self.items.pop()
"""
_PASSAGE = (
    "The ferry leaves the north pier at seven, before the fog has lifted. Most of its passengers work at the cannery "
    "on the island, and they sleep through the crossing with their hats over their faces. The captain, who has made "
    "the trip for thirty years, steers by the sound of the bell on the reef and rarely looks at his instruments."
)
_LETTER = (
    "Dear Ms. Okafor, thank you for your order of twelve oak chairs. We have recieved your payment, and the chairs "
    "will leave our workshop on Monday. The driver will call you an hour before he arives. If any chair is damaged, "
    "please send us a photograph within ten days, and we will replace it at no cost."
)

# Tasks whose right answer repeats most of the prompt.
REPEATING = {
    "rename": f"Rename the function to order_total, and give the whole function again.\n\n```python\n{_CODE}```",
    "extend": f"Add a method size to this class, and give the whole class again.\n\n```python\n{_CLASS}```",
    "quote": f"Repeat the following passage word for word.\n\n{_PASSAGE}",
    "correct": f"Correct the spelling in this letter, and change nothing else.\n\n{_LETTER}",
}

PROSE = (
    "Write a story about a lighthouse keeper who finds a letter in a bottle.",
    "Explain to a curious child why the sky is blue and sunsets are red.",
    "Describe a busy market in a mountain town on the first day of spring.",
    "Write an essay on what a city gains and loses by banning cars.",
    "Tell the story of two sisters who inherit a failing apple orchard.",
    "Explain how bread rises, and what can go wrong along the way.",
    "Write a long letter to a friend about your first month abroad.",
    "Describe how a river changes between its source and the open sea.",
    "Write a speech for the opening of a small village's new library.",
    "Explain why the printing press mattered so much to ordinary people.",
    "Write a review of a restaurant that serves nothing but soup.",
    "Tell a story about a robot that is afraid of the dark.",
    "Give detailed advice to someone who wants to start running at fifty.",
    "Describe a night train journey across a continent in deep winter.",
    "Write an article about how bees find flowers and tell each other.",
    "Discuss whether schools should teach every child to play an instrument.",
)
