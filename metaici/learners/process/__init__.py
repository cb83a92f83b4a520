"""The learner `BoxJenkins`: a `Process` beside a separate model of its loads and its noise."""
