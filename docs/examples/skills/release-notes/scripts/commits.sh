#!/bin/sh
exec git log --oneline "$1"..HEAD
