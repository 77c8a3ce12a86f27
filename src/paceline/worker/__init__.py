"""One device: its row tables, its graphs and its share of memory."""
