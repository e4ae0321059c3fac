"""`allranks doctor`: do collectives work here at all?"""
