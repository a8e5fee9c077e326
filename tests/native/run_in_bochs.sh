#!/bin/bash
# Runs a static program on a simulated Ice Lake machine, since qemu has no AVX-512.
# It fails if the program does.
#
# Usage: run_in_bochs.sh LINUX_IMAGE PROGRAM [ARGUMENT...]
set -euo pipefail

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
mkdir "$work/disc"
cp "${1:?there is no Linux image: set LINUX_IMAGE}" "$work/disc/linux"
cp "$2" "$work/program"
shift 2
cd "$work"

cp /bin/busybox .
cat >init <<END
#!/busybox sh
ORT_AMX_EMULATED=1 /program $*
echo "Exit status \$?"
/busybox sleep 1  # for the serial line to drain
END
chmod +x init
printf '%s\n' init busybox program | ./busybox cpio -o -H newc >disc/initrd
cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 disc
# Linux must be told the speed of the clock, and kept from features that Bochs 2.7 models wrongly.
# When init ends Linux panics, and reboots by a triple fault, which stops Bochs.
cat >disc/isolinux.cfg <<END
default linux initrd=initrd console=ttyS0,115200 quiet tsc_early_khz=50000 \
clearcpuid=fsrm,xsaves,xsavec,pku,sha_ni,aperfmperf,tsc_deadline_timer \
mitigations=off cryptomgr.notests panic=-1 reboot=t
END
genisoimage -quiet -o disc.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table disc

cat >bochsrc <<END
cpu: model=corei7_icelake_u, ips=50000000, reset_on_triple_fault=0
megs: 512
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
display_library: term
sound: driver=dummy
panic: action=fatal
END
# Debian's build starts in its debugger.
printf 'continue\nquit\n' >commands
TERM=dumb bochs -q -f bochsrc -rc commands </dev/null >log 2>&1 || true

[ -f console ] || { tail log; exit 1; }
sed '/^Exit status/q' console
grep -aq '^Exit status 0' console
