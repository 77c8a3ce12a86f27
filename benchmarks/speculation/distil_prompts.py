"""Prompts for distil_eagle3.py. The held-out ones share no template and no topic with the rest."""

# ruff: noqa: SIM905  (as lists, these would fill pages)

import random

_TEMPLATES = """\
Explain {} to a beginner.|What should I know about {}?|Write a short story that involves {}.|\
Give me five facts about {}.|Why does {} matter?|Describe the history of {}.|\
Write a poem about {}.|What are the pros and cons of {}?|How can I learn more about {}?|\
Write an email to a colleague about {}.|Summarize the main ideas behind {}.|\
What mistakes do people make with {}?|Write a blog post introduction on {}.|\
I am curious about {}. Where do I start?|Compare {} with {}.|How is {} related to {}?|\
Give step-by-step advice on {}.|What will {} look like in twenty years?|\
Write a dialogue between two friends who discuss {}.|Make a quiz about {}.|\
Tell me something surprising about {}.|Is {} overrated? Argue your case.|\
Write a Python function that has to do with {}.|Make up a math word problem on {}, and solve it.|\
My teacher asked for an essay on {}. Can you draft it?|List some tips for {}.|\
How does {} affect everyday life?|Define {} and give an example.|\
Write a product description for a book about {}.|I have a problem with {}. Can you help?|\
Plan a one-week course on {}.|Who are the important people in {}?|\
Write a news report on {}.|What questions should I ask an expert in {}?|\
Rewrite this more formally: I really like {}, it's way better than {}.|\
Recommend something for a person who enjoys {}.""".split("|")

_TOPICS = """\
photosynthesis,gravity,democracy,inflation,machine learning,climate change,jazz,chess,gardening,\
baking bread,running,meditation,the Roman Empire,the French Revolution,ancient Egypt,electricity,\
genetics,evolution,black holes,the solar system,earthquakes,recycling,renewable energy,databases,\
sorting algorithms,web design,cybersecurity,social media,photography,painting,architecture,poetry,\
Shakespeare,philosophy,ethics,psychology,nutrition,exercise,vaccines,the human heart,the brain,\
dinosaurs,dogs,cats,birds,forests,rivers,deserts,mountains,travel,camping,football,basketball,\
tennis,swimming,cooking pasta,coffee,tea,chocolate,farming,trade,taxes,investing,marketing,\
leadership,teamwork,public speaking,time management,education,parenting,friendship,music theory,\
the piano,film making,video games,board games,fashion,cars,trains,airplanes,ships,robots,\
smartphones,the internet,algebra,geometry,probability,statistics,calculus,prime numbers,chemistry,\
atoms,magnetism,light,sound,weather,the water cycle,maps,languages,grammar,journalism,law,\
human rights,elections,world wars,the Renaissance,mythology,religion,China,India,Brazil,Canada,\
Africa,Paris,New York,city planning,housing,remote work,customer service,startups,linked lists,\
recursion,file handling,unit testing,cloud computing,operating systems,stress,happiness,memory,\
first aid,yoga,dancing,theatre,museums,libraries,holidays,weddings,birthdays,insects,whales,\
space travel,nuclear power,plastic waste,woodworking,knitting,fishing,hiking,cycling""".split(",")

HELD_OUT = [
    "What makes a volcano erupt?",
    "Tomorrow is my first job interview. How do I prepare?",
    "Could you suggest a simple dinner using rice and eggs?",
    "Draft a note asking my landlord to repair the heating.",
    "Once upon a time a lighthouse keeper found a key. Continue the tale.",
    "In what ways do bacteria differ from viruses?",
    "Show me JavaScript code that reverses a string.",
    "A shop sells pens at 3 dollars each. How much do 14 pens cost?",
    "I keep waking up at night. Any ideas for sleeping better?",
    "Outline three days of sightseeing in Tokyo.",
    "Where did the Vikings come from, and where did they settle?",
    "Compose a thank-you speech for a retiring nurse.",
    "When should a small team use version control?",
    "Walk me through changing a flat tire.",
    "Do the tides have anything to do with the Moon?",
    "Name a few ways to save money as a student.",
    "Convince me to adopt a rabbit.",
    "Which is harder to play, the violin or the drums?",
    "My laptop is getting slow. What could be the reason?",
    "Invent a slogan and a pitch for a new ice cream shop.",
    "How did the printing press change Europe?",
    "Help me apologize to my sister for missing her graduation.",
    "What happens during a trial by jury?",
    "Teach me to fold a paper crane.",
]


def training_prompts(count: int) -> list[str]:
    pick = random.Random(0)
    return [pick.choice(_TEMPLATES).format(*pick.sample(_TOPICS, 2)) for _ in range(count)]
