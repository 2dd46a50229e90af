"""How the processes of a job find each other, whichever launcher started them.

They meet at a store, a small key-value server. The launcher shares this package with its ranks.
"""
