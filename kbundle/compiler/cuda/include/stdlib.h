// malloc, free and abs are built in. The rest lets host helpers parse; no kernel can call it.
#pragma once
#include <sys/types.h>
#define EXIT_SUCCESS 0
#define EXIT_FAILURE 1
#define RAND_MAX 2147483647
extern "C" void abort();
extern "C" double atof(const char*);
extern "C" int atoi(const char*);
extern "C" char* getenv(const char*);
extern "C" void exit(int);
extern "C" int rand();
