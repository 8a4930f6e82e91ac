target_sources(closeranks PRIVATE
  asking.cpp blame.cpp job_status.cpp timeline.cpp timeline_file.cpp tracer.cpp)
