target_sources(closeranks PRIVATE
  call_log.cpp call_record.cpp engine_report.cpp rank_report.cpp status_desk.cpp trace_feed.cpp)
