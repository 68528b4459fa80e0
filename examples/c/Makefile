# make && ./classify
# make -B TARGET=cpu:neoverse-n1 CC=aarch64-linux-gnu-gcc LDFLAGS=-static && qemu-aarch64 ./classify
AICOMP = aicomp
TARGET = cpu
CFLAGS = -O2 -Wall -Wextra

classify: main.c classifier.o
	$(CC) $(CFLAGS) $(LDFLAGS) main.c classifier.o -o $@ -lm -pthread

classifier.o: model.py
	$(AICOMP) build model:classifier --input 'float32[batch,3,32,32]' --target $(TARGET) -o $@
