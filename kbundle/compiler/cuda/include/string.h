// memcpy and memset are built in. The rest lets host helpers parse; no kernel can call it.
#pragma once
extern "C" int memcmp(const void*, const void*, size_t);
extern "C" int strcmp(const char*, const char*);
extern "C" int strncmp(const char*, const char*, size_t);
extern "C" size_t strlen(const char*);
