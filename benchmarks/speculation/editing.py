"""Conversations in which a model edits a file over several turns, and writes it out each time."""

INVENTORY = """\
class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, count):
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if self.items.get(name, 0) < count:
            raise ValueError(f"not enough {name} in stock")
        self.items[name] -= count
        if self.items[name] == 0:
            del self.items[name]

    def report(self):
        lines = [f"{name}: {count}" for name, count in sorted(self.items.items())]
        return "\\n".join(lines)"""
CLIENT = """\
async function loadUser(id) {
  const response = await fetch(`/api/users/${id}`);
  if (!response.ok) {
    throw new Error("could not load the user");
  }
  return response.json();
}

async function saveUser(user) {
  const response = await fetch(`/api/users/${user.id}`, {
    method: "PUT",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(user),
  });
  return response.ok;
}"""
COMPOSE = """\
services:
  web:
    image: shop/web:1.4
    ports:
      - "8080:80"
    environment:
      DATABASE_HOST: db
      LOG_LEVEL: info
    depends_on:
      - db
  db:
    image: postgres:15
    environment:
      POSTGRES_USER: shop
      POSTGRES_DB: orders
    volumes:
      - data:/var/lib/postgresql/data
volumes:
  data:"""


def _turns(name, language, text, first, *later):
    ask = "Reply with the whole updated file."
    opening = f"Here is {name}:\n\n```{language}\n{text}\n```\n\n{first} {ask}"
    return [opening, *(f"{change} {ask}" for change in later)]


CONVERSATIONS = [
    _turns(
        "inventory.py",
        "python",
        INVENTORY,
        "Rename the attribute items to stock.",
        "Add a method total that returns the sum of all counts.",
        "Make add raise ValueError if count is negative.",
    ),
    _turns(
        "client.js",
        "javascript",
        CLIENT,
        "Add a function deleteUser.",
        "Change the path /api/users to /api/v2/accounts.",
        "Put a one-line comment above each function.",
    ),
    _turns(
        "compose.yaml",
        "yaml",
        COMPOSE,
        "Change the log level to debug, and use postgres 16.",
        "Add a service called cache that runs redis:7.",
        "Set restart: always for every service.",
    ),
]
