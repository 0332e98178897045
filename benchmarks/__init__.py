"""One folder for each question. Run a script by its name: python3 run.py benchmark NAME"""
