"""The commands that inspect and measure: info, bench, doctor, report and inspect-dataset."""
