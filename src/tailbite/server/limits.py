"""What the server refuses to go past. The engine has limits of its own on messages, tools, schemas and more."""

LARGEST_BODY = 32 << 20  # bytes
MOST_BODY_BYTES = 1 << 30  # of all requests in hand
BODY_SECONDS = 120  # for a body to arrive
DEEPEST_BODY = 100  # objects and lists within each other

MOST_N = 128
MOST_ANSWERS = 1024  # of one request: its prompts times n
MOST_TOKENS = 1 << 23  # in the prompts of all those answers
MOST_SCORES = 1 << 22  # log-probabilities of those tokens and of their alternatives
USUAL_QUEUE = 2048  # answers that run or wait
