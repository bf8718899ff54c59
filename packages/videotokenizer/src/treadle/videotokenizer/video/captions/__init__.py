"""The captions of media files, and the tables that hold them. Nothing here imports torch.

finding.py  `Captions`: gives each file its captions, from a table or from the text file beside it.
rows.py     reads the rows of a caption table, and finds the file that each means.
tables.py   `read_table`: reads CSV, TSV and JSON as people save them.
"""
