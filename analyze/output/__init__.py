"""Results for people and for programs. Users' text stays text in all of them."""
