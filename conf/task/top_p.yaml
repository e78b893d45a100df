name: top_p
