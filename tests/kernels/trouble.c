/* Kernels that misbehave, and one that reports what a worker lets it do. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

void fail(int32_t* y) { assert(*y); }

void divide(int32_t* y) { raise(SIGFPE); }

void recurse(int32_t* y) {
  volatile int32_t deep[1000] = {*y};
  if (deep[1] == 0) recurse((int32_t*)deep);
  *y = deep[2];
}

/* It gives up at 2 GiB, so that a broken limit fails a test and not the machine. */
void hoard(int32_t* y) {
  static void* volatile last;
  for (int i = 0; i < 2048; i++) last = memset(malloc(1 << 20), 1, 1 << 20), usleep(100);
}

void scribble(int32_t* y) {
  for (int descriptor = 3; descriptor < 999; descriptor++) *y += write(descriptor, "garbage, and then some more", 27);
  sleep(5);
}

void say(int32_t* y) { printf("the number is %d\n", *y); }

void babble(int32_t* y) {
  for (;;) puts("and so on, and so on, and so on");
}

void pause_self(int32_t* y) { raise(SIGSTOP); }

void in_parallel(int32_t* y) {
#pragma omp parallel num_threads(3)
  __atomic_fetch_add(y, 1, __ATOMIC_RELAXED);
}

static int reach(int family, int kind, const char* path, int port) {
  struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  struct sockaddr_un local = {AF_UNIX};
  strncpy(local.sun_path, path, sizeof local.sun_path - 1);
  int descriptor = socket(family, kind, 0);
  if (descriptor < 0) return -1;
  return family == AF_UNIX ? connect(descriptor, &local, sizeof local)
                           : connect(descriptor, &address, sizeof address);
}

/* 0 if it worked, else errno. tests/test_confinement.py names the cases. */
void attempt(int32_t* result, const char* text, int32_t what, int32_t number) {
  struct rlimit limit;
  int outcome = -1;
  errno = ENOENT;
  switch (what) {
    case 0: outcome = open(text, O_RDONLY); break;
    case 1: outcome = open(text, O_WRONLY); break;
    case 2: outcome = open(text, O_WRONLY | O_CREAT | O_EXCL, 0600); break;
    case 3: outcome = opendir(text) ? 0 : -1; break;
    case 4: outcome = truncate(text, 0); break;
    case 5: outcome = chmod(text, 0666); break;
    case 6: outcome = unlink(text); break;
    case 7: outcome = reach(AF_INET, SOCK_STREAM, "", number); break;
    case 8: outcome = reach(AF_INET, SOCK_DGRAM, "", number); break;
    case 9: outcome = reach(AF_UNIX, SOCK_STREAM, text, 0); break;
    case 10: outcome = kill(number, 0); break;
    case 11: outcome = prlimit(number, RLIMIT_CORE, NULL, &limit) ?: prlimit(number, RLIMIT_CORE, &limit, NULL); break;
    case 12:
      if ((outcome = fork()) == 0) _exit(0);
      break;
    case 13: outcome = prctl(PR_SET_PDEATHSIG, SIGKILL); break;
    case 14: outcome = getenv(text) ? 0 : -1; break;
  }
  *result = outcome < 0 ? errno : 0;
}
