target_sources(closeranks PRIVATE dtype.cpp settings.cpp)
