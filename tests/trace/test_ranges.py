import allranks
from tests.made_up import Job
from tests.on_disk import write_cell


def test_a_long_list_of_ranks_is_shortened_in_words_and_whole_in_data(tmp_path):
    job, odd = Job(200), range(0, 200, 4)
    job.mpi(odd, count=9).mpi([rank for rank in job.all if rank not in odd])
    report = allranks.load(write_cell(tmp_path, job.end().cell()))
    assert report.summary == "50 ranks (0,4,8,12,...,196) depart from the others in the shape"
    assert report.culprits == list(odd)
    assert report.shapes.columns[0] == "ranks " + ",".join(map(str, odd))
