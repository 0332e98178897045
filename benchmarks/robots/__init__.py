"""Does it serve a robot?"""
