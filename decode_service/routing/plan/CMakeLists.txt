# The planner of kvrelay-load runs these rules too, without the rest of a worker.
kvrelay_library(prompt_plan)
