"""Does it work wherever it claims to?"""
