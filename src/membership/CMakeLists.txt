target_sources(closeranks PRIVATE agreement.cpp council.cpp detector.cpp letter.cpp)
