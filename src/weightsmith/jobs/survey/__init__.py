"""What fixed-point rounding and entropy coding would make of many files."""

from weightsmith.jobs.survey.job import SurveyReport, survey
from weightsmith.jobs.survey.tally import SurveyRow

__all__ = ["SurveyReport", "SurveyRow", "survey"]
