# shellcheck shell=bash disable=SC2154
python "$sageScripts/mend.py"
python "$sageScripts/add_guard.py"
